"""The standing coordinator: its register of proposals, and the supervisor of their runs."""
