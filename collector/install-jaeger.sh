#!/bin/sh
# Installs Jaeger v2 as collector/bin/jaeger. Needs only Go.
# The Go module holds Jaeger's API but only a placeholder for its web page.
set -eu
CDPATH='' cd -- "$(dirname -- "$0")"
. ./go-settings.sh

# Go knows this module only by its v1 tags. cmd/jaeger in it is the v2 program.
module=github.com/jaegertracing/jaeger@v1.75.0

# `go install package@version` refuses a module with a replace directive, which this one has.
go mod download "$module"
source_dir=$(go list -m -f '{{.Dir}}' "$module")
GOBIN="$PWD/bin" nice go -C "$source_dir" install -trimpath -gcflags="$gcflags" -ldflags='-s -w' ./cmd/jaeger
echo "$PWD/bin/jaeger"
