"""What will run, in terms that name no framework."""
