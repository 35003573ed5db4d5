"""Everything that runs outside the caller's process: in a sandbox, or in a helper beside it.

Every sandbox is forked from a process that holds these modules, and each import there makes each
fork slower. So they use the standard library alone, and `_c_modules` rather than the wrappers that
pull in `re`, `enum` or `typing`.
"""
