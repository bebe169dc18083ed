#!/bin/sh
# Installs Jaeger v2 as collector/bin/jaeger. Needs only Go.
# The Go module holds Jaeger's API but only a placeholder for its web page.
set -eu
CDPATH='' cd -- "$(dirname -- "$0")"

command -v go >/dev/null || { echo "install-jaeger.sh: Go is not installed" >&2; exit 1; }

# A Go workspace or C compiler on the machine must not change the build.
export GOWORK=off CGO_ENABLED=0 GOBIN="$PWD/bin"

# Go knows this module only by its v1 tags. cmd/jaeger in it is the v2 program.
module=github.com/jaegertracing/jaeger@v1.75.0

# `go install package@version` refuses a module with a replace directive, which this one has.
go mod download "$module"
source_dir=$(go list -m -f '{{.Dir}}' "$module")
nice go -C "$source_dir" install -trimpath -ldflags='-s -w' ./cmd/jaeger
echo "$GOBIN/jaeger"
