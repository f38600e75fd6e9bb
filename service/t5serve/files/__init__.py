"""`t5serve encode`: a whole file in, a whole file out, and a killed run resumed. job.py shows the way through."""
