"""What runs inside a sandbox, and its wire format.

Every sandbox is forked from a process that holds these modules, and each import there makes each
fork slower. So they use the standard library alone, and `c_modules` rather than the wrappers that
pull in `re`, `enum` or `typing`.
"""
