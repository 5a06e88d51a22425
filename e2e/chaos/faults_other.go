//go:build !linux

package main

// The storage faults need Linux's mount namespaces and /proc.
var storageFaults []fault

func enterMountNamespace() {}

func mountDatabaseDisk(string) (unmount func(), err error) { return func() {}, nil }
