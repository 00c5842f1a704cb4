/* Whether the compiler knows the bfloat16 instructions: gcc does from 11, and clang from 12. An
 * older one still builds the rest. */
#if defined(__x86_64__) && (defined(__clang__) ? __clang_major__ >= 12 : __GNUC__ >= 11)
#define BUILDS_BFLOAT16 1
#else
#define BUILDS_BFLOAT16 0
#endif
