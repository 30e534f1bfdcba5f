"""What ranks say to each other: the roll call, the vote and the gradient weights."""
