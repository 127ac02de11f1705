from secure_fed.app.cli import main

main()
