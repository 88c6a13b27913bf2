version: "2"
linters:
  enable: [errorlint, misspell, nilerr, unconvert, unparam, usestdlibvars]
  settings:
    staticcheck:
      dot-import-whitelist: [github.com/backplane/backplane/internal/testenv]
  exclusions:
    presets: [std-error-handling]
    rules:
      # C reads these fields.
      - {path: pjrt/abi.go, linters: [unused], text: field}
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
