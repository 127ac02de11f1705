"""Scripts that measure speed and accuracy. Run each from the checkout: python -m benchmarks.NAME"""
