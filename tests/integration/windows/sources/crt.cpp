// What the compiler's own code expects of a C runtime.
extern "C" {
void* malloc(size_t);
void free(void*);
int _fltused;
size_t __security_cookie;
// Its callers expect it to keep every register.
__attribute__((naked)) void __security_check_cookie(size_t) { __asm__("ret"); }
int _DllMainCRTStartup() { return 1; }
}

void* operator new(size_t size) { return malloc(size); }
void operator delete(void* memory, size_t) noexcept { free(memory); }
