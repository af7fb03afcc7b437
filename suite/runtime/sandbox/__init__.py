"""A sandbox is a throw-away copy of a version's files. Each launch runs in one, so that none sees what another wrote.

Small files are copied, and large ones linked, to be read in place. Ranks import this package, but for `keeper`.
"""
