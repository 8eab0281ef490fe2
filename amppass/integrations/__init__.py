"""amppass inside the training loops of other libraries. Each module imports its library.

Capture follows the code of this package as it does a user's, since it holds the steps.
"""
