"""The compiled inner loops. They see arrays only, allocate nothing and release the interpreter lock."""
