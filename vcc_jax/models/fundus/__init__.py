"""DCAMIL and the multiple-instance methods that it is compared with."""
