#ifndef EX_ASYNC
#define EX_ASYNC 1
#endif
#ifndef EX_TRACE
#define EX_TRACE 0
#endif
#ifndef EX_WARPS
#define EX_WARPS 16
#endif
