"""CPU kernels in C++, built on first use, and the operators that call them."""
