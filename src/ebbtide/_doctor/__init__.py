"""The checks behind `ebbtide doctor`."""
