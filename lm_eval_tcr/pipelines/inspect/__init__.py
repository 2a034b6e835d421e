"""`tcr inspect`: the heads behind one type of error."""
