"""A script as a command.

flags      argparse types and actions, and the parser
roles      what a flag means for a stored model, a resumed run and the cache
shared     the flags that every script has
config     from the command line and a YAML file to settings
user_code  functions that a flag names in a user's file
command    standard streams and the exit status
copying    the verb `copy`
errors     what can end a launch
signals    stop signals
peers      which process failed first
"""
