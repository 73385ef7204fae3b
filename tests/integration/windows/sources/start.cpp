// The least that a program needs to start. Static constructors do not run.
int main(int, char**);

extern "C" {
__declspec(dllimport) void exit(int);
__declspec(dllimport) int __getmainargs(int*, char***, char***, int, int*);

void mainCRTStartup() {
  int count, mode = 0;
  char **arguments, **environment;
  __getmainargs(&count, &arguments, &environment, 0, &mode);
  exit(main(count, arguments));
}
}
