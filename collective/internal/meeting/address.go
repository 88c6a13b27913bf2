package meeting

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"syscall"

	"github.com/backplane/backplane/sdk"
)

// resolve returns the addresses that the host of address stands for. It refuses any beyond loopback unless the job
// has a secret. A host that stands for all interfaces means this machine, as it does to a client.
func resolve(ctx context.Context, address string, job Job) (ips []netip.Addr, port string, err error) {
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		return nil, "", err
	}
	if ips, err = net.DefaultResolver.LookupNetIP(ctx, "ip", cmp.Or(host, "0.0.0.0")); err != nil {
		return nil, "", err
	}
	for i, ip := range ips {
		ips[i] = ip.Unmap()
		if ips[i].IsUnspecified() {
			ips[i] = netip.AddrFrom4([4]byte{127, 0, 0, 1})
		}
		if !ips[i].IsLoopback() && job.Secret == "" {
			return nil, "", sdk.Errorf(sdk.ErrInvalidArgument, "%s is beyond loopback, so the ranks need a secret to keep others out. "+
				`Give all of them the same one, as by: export BACKPLANE_JOB_SECRET=$(openssl rand -hex 16)`, address)
		}
	}
	return ips, port, nil
}

// listenAt listens on the first of the address's IPs that this machine has. If it has none, the address is that of
// something which forwards to it, and it listens on the interface that leads there.
func listenAt(ctx context.Context, address string, job Job) (net.Listener, error) {
	ips, port, err := resolve(ctx, address, job)
	if err != nil {
		return nil, err
	}
	listen := func(ip string) (net.Listener, error) {
		return new(net.ListenConfig).Listen(ctx, "tcp", net.JoinHostPort(ip, port))
	}
	// An address that other machines can reach serves this machine's ranks too.
	slices.SortStableFunc(ips, func(a, b netip.Addr) int { return cmp.Compare(reach(b), reach(a)) })
	for _, ip := range ips {
		if listener, err := listen(ip.String()); !errors.Is(err, syscall.EADDRNOTAVAIL) && !errors.Is(err, syscall.EAFNOSUPPORT) {
			return listener, err
		}
	}
	route, err := new(net.Dialer).DialContext(ctx, "udp", net.JoinHostPort(ips[0].String(), port)) // It sends nothing.
	if err != nil {
		return nil, err
	}
	defer route.Close()
	return listen(hostOf(route.LocalAddr()))
}

// reach ranks an address by how many can reach it.
func reach(ip netip.Addr) int {
	switch {
	case ip.IsGlobalUnicast():
		return 2
	case ip.IsLoopback():
		return 1
	}
	return 0
}

func hostOf(a net.Addr) string {
	host, _, _ := net.SplitHostPort(a.String()) // The address of a socket has both.
	return host
}

func isLoopback(host string) bool { return net.ParseIP(host).IsLoopback() }

// isLoopbackByName reports whether address means loopback on every machine.
func isLoopbackByName(address string) bool {
	host, _, _ := net.SplitHostPort(address) // Attend has checked it.
	return host == "localhost" || isLoopback(host)
}

// outwardAddress returns the first address of this machine that others may reach, or else nothing.
func outwardAddress() string {
	addresses, _ := net.InterfaceAddrs() // Without them there is none.
	for _, a := range addresses {
		if network, ok := a.(*net.IPNet); ok && network.IP.IsGlobalUnicast() {
			return network.IP.String()
		}
	}
	return ""
}
