"""The online learner and its parts."""
