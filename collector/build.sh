#!/bin/sh
# Builds the OpenTelemetry Collector of builder-manifest.yaml into collector/bin/otelcol.
# Needs only Go 1.26 or later.
set -eu
CDPATH='' cd -- "$(dirname -- "$0")"

command -v go >/dev/null || { echo "build.sh: Go is not installed" >&2; exit 1; }

# A Go workspace or C compiler on the machine must not change the build.
export GOWORK=off CGO_ENABLED=0

# The builder refuses components of another release than its own.
version=$(sed -n 's/^  version: //p' builder-manifest.yaml)

mkdir -p bin
nice go run "go.opentelemetry.io/collector/cmd/builder@v$version" --config builder-manifest.yaml

# The original stays, so that a repeat need not link again. Renaming leaves a running Collector alone.
cp bin/_build/otelcol bin/otelcol.new
mv -f bin/otelcol.new bin/otelcol
echo "$PWD/bin/otelcol"
