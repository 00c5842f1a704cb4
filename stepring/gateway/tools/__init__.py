"""Tool calls, as each family of models writes them.

A `dialect` fits a chat to the model's template and names one of the `forms`. That gives the
`grammar` which binds the calls, and the `reader` which finds them in the text as it comes.
"""
