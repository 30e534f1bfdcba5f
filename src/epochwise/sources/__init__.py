"""How each kind of dataset and loader splits into cheap records and a costly load."""
