"""Other libraries' values as plain data. A library is imported only once one of its values is met."""
