// Package plugin turns a backend into a plugin process.
//
// A vendor's executable, named backplane-NAME, calls [Serve]. A program that
// wants to isolate a backend which it links calls [ServeIfRequested] and passes
// the same backend to host.WithIsolated.
package plugin
