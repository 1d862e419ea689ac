#define EX_ASYNC 1
#define EX_TRACE 0
