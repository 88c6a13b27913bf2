package main

import "context"

func newPlugin(context.Context, []string) error { return nil }
