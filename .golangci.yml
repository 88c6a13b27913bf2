version: "2"
linters:
  enable: [errorlint, lll, misspell, nilerr, unconvert, unparam, usestdlibvars]
  settings:
    lll: {line-length: 140}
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
