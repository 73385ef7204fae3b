#!/bin/sh
# Goes before each compile. Since Ninja's commands name only this script, a cache or a worker that comes or goes
# rebuilds nothing.
launcher=@LAUNCHER@
with_header() { ${launcher:+"$launcher"} "$@"; }
if [ "$1" = --outline ]; then
  shift
  with_header() { @OUTLINE@ "$@"; }
fi

# The files of --debug-info.
case "$* " in
@DEBUG_FILES@esac

case "$*" in
  *c++-header*cmake_pch.hxx*)
    with_header "$@"
    exit
    ;;
  *cmake_pch.hxx*)
    if messages=$(with_header "$@" 2>&1); then
      [ -z "$messages" ] || printf '%s\n' "$messages" >&2
      exit 0
    fi
    # A few files clash with a declaration that they would not have included. They are compiled as they stand.
    for word; do
      shift
      case $word in
        -include-pch) word=-include ;;
        */cmake_pch.hxx | */cmake_pch.hxx.pch) word=/dev/null ;;
      esac
      set -- "$@" "$word"
    done
    ;;
esac
exec ${launcher:+"$launcher"} "$@"
