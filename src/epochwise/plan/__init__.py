"""MONAI's random transforms as data: they draw as always, a plan notes what is due, and one executor does it."""
