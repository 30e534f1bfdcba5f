"""What ranks say to each other: the roll call, the control group and lockstep."""
