"""The code that emitted modules share. It is never imported: the parts that one needs are copied.

It may use only what `function_text.IMPORTED` and `scope.RUNTIME` list.
"""
