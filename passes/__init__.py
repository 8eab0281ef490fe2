"""The passes, one in each file. `amppass.pipeline` puts them in order.

A pass is a function that changes an `ir.Program` in place. Its file opens with its rules, and with
a few nodes before and after.
"""
