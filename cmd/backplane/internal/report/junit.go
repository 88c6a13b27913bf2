package report

import (
	"encoding/xml"
	"io"
	"strconv"
	"strings"

	"github.com/backplane/backplane/conformance"
)

type junitSuite struct {
	Name       string      `xml:"name,attr"`
	Tests      int         `xml:"tests,attr"`
	Failures   int         `xml:"failures,attr"`
	Errors     int         `xml:"errors,attr"` // It stays zero, since a crash is a failure too. Some readers demand it.
	Skipped    int         `xml:"skipped,attr"`
	Properties []fact      `xml:"properties>property"`
	Cases      []junitCase `xml:"testcase"`
}

type junitCase struct {
	Name    string        `xml:"name,attr"`
	Class   string        `xml:"classname,attr"`
	Time    string        `xml:"time,attr"`
	Failure *junitMessage `xml:"failure"`
	Skipped *junitMessage `xml:"skipped"`
	Output  string        `xml:"system-out,omitempty"`
}

type junitMessage struct {
	Message string `xml:"message,attr"`
	Text    string `xml:",chardata"`
}

// JUnit writes a test suite for each run.
func JUnit(w io.Writer, r *conformance.Report) error {
	var all struct {
		XMLName xml.Name     `xml:"testsuites"`
		Suites  []junitSuite `xml:"testsuite"`
	}
	for _, run := range r.Runs {
		suite := junitSuite{Name: run.Backend + "." + run.Mode, Tests: len(run.Cases), Properties: facts(r, run)}
		var selfReported []string
		for _, f := range suite.Properties {
			if f.SelfReported {
				selfReported = append(selfReported, f.Name)
			}
		}
		suite.Properties = append(suite.Properties, fact{Name: "self-reported", Value: strings.Join(selfReported, ", ")})
		for _, result := range run.Cases {
			c := junitCase{Name: result.ID, Class: suite.Name, Time: strconv.FormatFloat(result.Seconds, 'f', 6, 64)}
			switch result.Status {
			case conformance.Pass:
			case conformance.Unsupported:
				c.Skipped = &junitMessage{Message: Line(result.Detail)}
				suite.Skipped++
			default:
				c.Failure = &junitMessage{conformance.RuleOf(result.ID), Lines(result.Detail)}
				c.Output = Lines(result.Output)
				suite.Failures++
			}
			suite.Cases = append(suite.Cases, c)
		}
		all.Suites = append(all.Suites, suite)
	}
	text, err := xml.MarshalIndent(all, "", "  ")
	if err == nil {
		_, err = io.WriteString(w, xml.Header+string(text)+"\n")
	}
	return err
}
