"""CompileGrammar: a grammar is tried once, in a child, and then the workers prepare it."""
