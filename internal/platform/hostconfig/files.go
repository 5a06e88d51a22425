package hostconfig

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"syscall"
)

// WritePrivateFile atomically and durably replaces the file at path with text, with mode 0600.
func WritePrivateFile(path, text string) error {
	return StreamPrivateFile(path, func(file io.Writer) error {
		_, err := io.WriteString(file, text)
		return err
	})
}

// StreamPrivateFile is WritePrivateFile for contents that the write callback produces.
func StreamPrivateFile(path string, write func(io.Writer) error) error {
	dir := filepath.Dir(path)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	file, err := os.CreateTemp(dir, "."+filepath.Base(path)+"-*")
	if err != nil {
		return err
	}
	defer func() { _ = os.Remove(file.Name()) }()
	if err := errors.Join(write(file), file.Sync(), file.Close()); err != nil {
		return err
	}
	return RenameDurably(file.Name(), path)
}

// RenameDurably renames a file or a directory within its parent directory, and syncs that parent.
func RenameDurably(oldPath, newPath string) error {
	if err := os.Rename(oldPath, newPath); err != nil {
		return err
	}
	directory, err := os.Open(filepath.Dir(newPath))
	if err != nil {
		return err
	}
	return errors.Join(directory.Sync(), directory.Close())
}

// LockFile takes a POSIX read lock on path, which is released when ctx is canceled or the process exits for any reason.
// The process must not open the file again, because closing any descriptor of it releases the lock.
func LockFile(ctx context.Context, path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	context.AfterFunc(ctx, func() { _ = file.Close() })
	return syscall.FcntlFlock(file.Fd(), syscall.F_SETLK, &syscall.Flock_t{Type: syscall.F_RDLCK})
}

// ReadLockedFile returns the contents of path if another process has locked it with LockFile, and "" otherwise.
func ReadLockedFile(path string) string {
	file, err := os.Open(path)
	if err != nil {
		return ""
	}
	defer func() { _ = file.Close() }()
	lock := syscall.Flock_t{Type: syscall.F_WRLCK}
	if syscall.FcntlFlock(file.Fd(), syscall.F_GETLK, &lock) != nil || lock.Type == syscall.F_UNLCK {
		return ""
	}
	text, _ := io.ReadAll(file)
	return string(text)
}

// readPEMFile removes every byte order mark, including those inside concatenated files. encoding/pem silently skips a block that follows one.
func readPEMFile(path string) ([]byte, error) {
	text, err := os.ReadFile(path)
	return bytes.ReplaceAll(text, []byte("\ufeff"), nil), err
}

// LoadKeyPair reads a certificate chain and its key.
func LoadKeyPair(certPath, keyPath string) (tls.Certificate, error) {
	chain, chainErr := readPEMFile(certPath)
	key, keyErr := readPEMFile(keyPath)
	if err := cmp.Or(chainErr, keyErr); err != nil {
		return tls.Certificate{}, err
	}
	return tls.X509KeyPair(chain, key)
}

// AppendCertificates adds the CA certificates in the file at path to pool.
func AppendCertificates(pool *x509.CertPool, path string) error {
	authorities, err := readPEMFile(path)
	if err == nil && !pool.AppendCertsFromPEM(authorities) {
		return fmt.Errorf("%s contains no PEM certificate", path)
	}
	return err
}
