// Runs the command in the UTF-16 file <own path>.txt, with this program's arguments after it.
#include <stdio.h>
#include <windows.h>

static wchar_t command[40000];

int wmain(void) {
  wchar_t path[1024];
  GetModuleFileNameW(NULL, path, 1000);
  FILE* file = _wfopen(wcscat(path, L".txt"), L"rb");
  fread(command, sizeof(wchar_t), 4000, file);

  const wchar_t* arguments = GetCommandLineW();
  for (BOOL quoted = FALSE; *arguments && (quoted || *arguments != L' '); ++arguments) {
    quoted ^= *arguments == L'"';
  }
  STARTUPINFOW startup = {sizeof startup};
  PROCESS_INFORMATION child;
  DWORD status = 127;
  if (CreateProcessW(NULL, wcscat(command, arguments), NULL, NULL, TRUE, 0, NULL, NULL, &startup, &child)) {
    WaitForSingleObject(child.hProcess, INFINITE);
    GetExitCodeProcess(child.hProcess, &status);
  }
  return status;
}
