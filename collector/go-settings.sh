# What build.sh and install-jaeger.sh share. With the same settings, they compile Go's standard library once.

command -v go >/dev/null || { echo "$0: Go is not installed" >&2; exit 1; }

# A Go workspace or C compiler on the machine must not change the build.
export GOWORK=off CGO_ENABLED=0
# The compiler takes less time if it collects its garbage less often.
export GOGC="${GOGC:-400}"
# The linker strips the debugging data anyway. With GCFLAGS='-N -l' the build is quicker still, and the program slower.
gcflags="all=-dwarf=false ${GCFLAGS:-}"
