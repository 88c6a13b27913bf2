package wire

import (
	"context"
	"errors"
	"strconv"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/backplane/backplane/internal/base/blame"
	"github.com/backplane/backplane/sdk"
)

const (
	codeTrailer   = "backplane-code"
	vendorTrailer = "backplane-vendor-code"
	// A status travels in a header, whose size is bounded.
	maxMessage = 64 << 10
)

// Flatten returns the parts of err that travel.
func Flatten(err error) (code sdk.Code, vendor int64, message string) {
	e := sdk.AsError(err)
	if e.Err != nil {
		message = blame.Of(e).Prefix() + e.Err.Error()
	}
	return e.Code, e.VendorCode, message[:min(len(message), maxMessage)]
}

// Rebuild is the inverse of [Flatten].
func Rebuild(code sdk.Code, vendor int64, message string) error {
	e := &sdk.Error{Code: code, VendorCode: vendor}
	if tickets, rest := blame.CutPrefix(message); tickets != nil {
		e.Err = blame.Wrap(errors.New(rest), tickets)
	} else if message != "" {
		e.Err = errors.New(message)
	}
	return e
}

// Status returns err as the status of the call that ctx belongs to.
func Status(ctx context.Context, err error) error {
	_, already := err.(interface{ GRPCStatus() *status.Status }) //nolint:errorlint // A wrapped one is a backend's detail.
	if err == nil || already {
		return err
	}
	code, vendor, message := Flatten(err)
	// It fails only if the call is over, and then nobody reads the trailer.
	_ = grpc.SetTrailer(ctx, metadata.Pairs(codeTrailer, strconv.Itoa(int(code)), vendorTrailer, strconv.FormatInt(vendor, 10)))
	return status.Error(codes.Unknown, message)
}

// ErrorOf returns the plugin's error for a failed call, or nil if the failure was
// the transport's.
func ErrorOf(err error, trailer metadata.MD) error {
	number := func(key string) int64 {
		values := trailer.Get(key)
		if len(values) == 0 {
			return 0
		}
		n, _ := strconv.ParseInt(values[0], 10, 64) // Rubbish counts as absent.
		return n
	}
	s := status.Convert(err)
	switch code := number(codeTrailer); {
	case code > 0 && code < 1<<16:
		return Rebuild(sdk.Code(code), number(vendorTrailer), s.Message())
	case s.Code() == codes.Unimplemented:
		return Rebuild(sdk.ErrUnsupported, 0, s.Message())
	case s.Code() == codes.Unavailable, s.Code() == codes.Canceled, s.Code() == codes.DeadlineExceeded:
		return nil
	}
	return Rebuild(sdk.ErrInternal, 0, s.Message())
}
