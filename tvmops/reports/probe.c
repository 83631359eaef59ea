// Needs what every program needs of the C compiler: the C library's headers, and libm.
#include <math.h>
#include <pthread.h>

double probe(double x) { return sin(x); }
