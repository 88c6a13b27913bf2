version: "2"
linters:
  enable: [errorlint, misspell, nilerr, unconvert, unparam, usestdlibvars]
  settings:
    errcheck:
      # Closing on the way out has nothing to add to the result.
      exclude-functions: ["(io.Closer).Close"]
    staticcheck:
      dot-import-whitelist: [github.com/backplane/backplane/internal/testenv]
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
