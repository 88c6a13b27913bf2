package driverapi

import (
	"fmt"
	"slices"
	"strings"

	"github.com/backplane/backplane/sdk"
)

func portable(code int32) sdk.Code {
	if code >= codeCaptureFirst && code <= codeCaptureLast {
		return sdk.ErrCapture
	}
	for _, c := range Constants {
		if c.Code != 0 && c.Value == code {
			return c.Code
		}
	}
	return sdk.ErrInternal
}

// MentionsLoss reports whether the message of a library that sits on a driver, such as
// XLA, passes on an error after which the device is lost.
func MentionsLoss(message string) bool {
	// Code that uses CUDA's or HIP's runtime API often gives only the error's text.
	spellings := []string{
		"an illegal memory access was", "an illegal instruction was", "misaligned address", "device-side assert triggered",
		"unspecified launch failure", "uncorrectable ECC error", "the launch timed out and was terminated", "hardware stack error",
	}
	for _, c := range Constants {
		if c.Code != sdk.ErrDeviceLost {
			continue
		}
		// XLA on ROCm has names of its own for some, and numbers for the rest.
		spellings = append(spellings, strings.TrimPrefix(c.CUDA, "CUDA"), fmt.Sprintf("hipError_t(%d)", c.Value))
		if c.HIP != "" {
			spellings = append(spellings, c.HIP, "HIP_ERROR_"+strings.TrimPrefix(c.HIP, "hipError"))
		}
	}
	return slices.ContainsFunc(spellings, func(s string) bool { return strings.Contains(message, s) })
}

// wantsContext reports whether the driver may have objected to the thread's context.
// The call has then done nothing, and can be made again. Without a context, a copy that spans two
// mappings is an invalid value.
func WantsContext(code int32) bool {
	return code == codeInvalidContext || code == codeInvalidHandle || code == CodeInvalidValue
}
