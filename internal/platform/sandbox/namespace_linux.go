//go:build amd64 || arm64

package sandbox

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// CheckMountNamespace returns an error unless this host can enforce the Protection of policy with Policy.MountNamespace.
func CheckMountNamespace(policy Policy) error {
	if slices.Contains(policy.SecretPaths, "/proc") {
		return errors.New("/proc must be hidden, because Toolgate's command line contains a credential")
	}
	probe := Policy{Interactive: true, MountNamespace: true, Protection: Protection{MaxLandlockABI: policy.MaxLandlockABI}}
	cmd, err := Command(probe, "/bin/sh", []string{"-c", ":"}, nil)
	if err != nil {
		return err
	}
	cmd.Dir = "/"
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("cannot create a mount namespace: %s", cmp.Or(string(bytes.TrimSpace(output)), err.Error()))
	}
	return nil
}

// buildNamespaceAttributes returns the attributes that start the launcher in a new mount namespace, with the capability to change it.
// The command must not reach the host's files through /proc/PID/root. A user namespace prevents that, and so does any Landlock ruleset.
func buildNamespaceAttributes(abi int) *syscall.SysProcAttr {
	var capabilities [2]unix.CapUserData
	_ = unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &capabilities[0]) // a failure selects the user namespace
	if os.Geteuid() == 0 && capabilities[0].Effective&(1<<unix.CAP_SYS_ADMIN) != 0 && abi >= abiScopes {
		return &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNS}
	}
	return &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWNS | unix.CLONE_NEWUSER, AmbientCaps: []uintptr{unix.CAP_SYS_ADMIN},
		UidMappings: []syscall.SysProcIDMap{{ContainerID: os.Geteuid(), HostID: os.Geteuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{ContainerID: os.Getegid(), HostID: os.Getegid(), Size: 1}},
	}
}

// replaceRoot changes the root of the launcher's mount namespace to a read-only file system that contains only what policy grants.
func replaceRoot(policy Policy) error {
	workingDir, err := unix.Getwd()
	if err != nil {
		return err
	}
	mounts := planMounts(buildPathRules(policy))
	_, links := resolvePaths(slices.Concat(policy.ReadOnly, policy.Writable, policy.PrivateDirs, systemPaths))
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return fmt.Errorf("make the mounts private: %w", err)
	}
	// Until pivot_root, an absolute path still refers to the host's file, although the new root is mounted on top of it.
	root, err := createFileSystem("tmpfs", "mode=755")
	if err != nil {
		return err
	}
	if err := unix.MoveMount(root, "", unix.AT_FDCWD, "/", unix.MOVE_MOUNT_F_EMPTY_PATH); err != nil {
		return fmt.Errorf("mount the new root: %w", err)
	}
	builder := rootBuilder{root: root, mounts: mounts, created: map[string]bool{"/": true}, skeletons: []int{root}}
	if err := builder.populate(links); err != nil {
		return err
	}
	if err := unix.Fchdir(root); err != nil {
		return err
	}
	if err := unix.PivotRoot(".", "."); err != nil {
		return fmt.Errorf("pivot_root: %w", err)
	}
	if err := unix.Unmount(".", unix.MNT_DETACH); err != nil {
		return fmt.Errorf("detach the host's root: %w", err)
	}
	return os.Chdir(workingDir)
}

// rootBuilder populates the new root. The descriptors that it leaves open are closed by execve.
type rootBuilder struct {
	root      int
	mounts    map[string]mountMode
	created   map[string]bool // the directories that lead to the mounts
	skeletons []int           // the file systems that contain those directories, and become read-only
}

func (b *rootBuilder) populate(links []string) error {
	if b.mounts["/tmp"] == 0 {
		if err := b.mountFileSystem("/tmp", "tmpfs", "mode=1777"); err != nil {
			return err
		}
		b.created["/tmp"] = true
	}
	for _, path := range slices.Sorted(maps.Keys(b.mounts)) { // a directory precedes its descendants
		if err := b.mountPath(path, b.mounts[path]); err != nil {
			return fmt.Errorf("mount %s: %w", path, err)
		}
	}
	if err := errors.Join(
		b.mountProc(), b.mountFileSystem("/dev/shm", "tmpfs", "mode=1777"), b.mountFileSystem("/dev/pts", "devpts", "ptmxmode=666"),
		unix.Symlinkat("pts/ptmx", b.root, "dev/ptmx"), b.copyLinks(links),
	); err != nil {
		return err
	}
	for _, skeleton := range b.skeletons {
		if err := unix.MountSetattr(skeleton, "", unix.AT_EMPTY_PATH, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}); err != nil {
			return err
		}
	}
	return nil
}

// mountPath skips a path that is inaccessible, or that was removed or moved behind a symbolic link after it was resolved, unless it must be protected.
func (b *rootBuilder) mountPath(path string, mode mountMode) error {
	source, err := openPath(unix.AT_FDCWD, path)
	if err != nil {
		if mode == mountWritable || getMountMode(b.mounts, filepath.Dir(path)) == 0 {
			return nil
		}
		return err
	}
	defer func() { _ = unix.Close(source) }()
	var stat unix.Stat_t
	if err := unix.Fstat(source, &stat); err != nil {
		return err
	}
	isDir := stat.Mode&unix.S_IFMT == unix.S_IFDIR
	if mode == mountHidden && isDir {
		return b.mountSkeleton(path)
	}
	var attributes unix.MountAttr
	if mode != mountWritable {
		attributes.Attr_set = unix.MOUNT_ATTR_RDONLY | unix.MOUNT_ATTR_NODEV
	}
	sourceDir, sourceName := source, ""
	if mode == mountHidden {
		sourceDir, sourceName = unix.AT_FDCWD, os.DevNull // cannot be opened, because of MOUNT_ATTR_NODEV
	}
	tree, err := unix.OpenTree(sourceDir, sourceName, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_RECURSIVE|unix.AT_EMPTY_PATH)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(tree) }()
	if err := unix.MountSetattr(tree, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, &attributes); err != nil {
		return err
	}
	return b.attachMount(tree, path, isDir)
}

// mountProc mounts the host's /proc. It is writable for the sake of /proc/self/uid_map, but root must not change the kernel's settings.
func (b *rootBuilder) mountProc() error {
	if err := b.mountPath("/proc", mountWritable); err != nil || os.Geteuid() != 0 {
		return err
	}
	entries, err := os.ReadDir("/proc")
	for _, entry := range entries {
		if _, notPID := strconv.Atoi(entry.Name()); notPID != nil && entry.Type() != os.ModeSymlink {
			err = errors.Join(err, b.mountPath("/proc/"+entry.Name(), mountReadOnly))
		}
	}
	return err
}

func (b *rootBuilder) mountFileSystem(path, fsType, option string) error {
	mount, err := createFileSystem(fsType, option)
	if err != nil {
		return err
	}
	return b.attachMount(mount, path, true)
}

// mountSkeleton mounts an empty file system that becomes read-only.
func (b *rootBuilder) mountSkeleton(path string) error {
	mount, err := createFileSystem("tmpfs", "mode=755")
	if err != nil {
		return err
	}
	b.skeletons = append(b.skeletons, mount)
	return b.attachMount(mount, path, true)
}

// attachMount attaches mount at path in the new root, and creates the mount point if it is missing.
func (b *rootBuilder) attachMount(mount int, path string, isDir bool) error {
	target, err := openPath(b.root, "."+path)
	if errors.Is(err, unix.ENOENT) {
		if err = b.createDirectory(filepath.Dir(path)); err == nil && isDir {
			err = unix.Mkdirat(b.root, "."+path, 0o755)
		} else if err == nil {
			err = unix.Mknodat(b.root, "."+path, unix.S_IFREG, 0)
		}
		if err == nil {
			target, err = openPath(b.root, "."+path)
		}
	}
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(target) }()
	return unix.MoveMount(mount, "", target, "", unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_EMPTY_PATH)
}

// createDirectory creates dir and its missing ancestors in the new root.
func (b *rootBuilder) createDirectory(dir string) error {
	if unix.Fstatat(b.root, "."+dir, new(unix.Stat_t), unix.AT_SYMLINK_NOFOLLOW) == nil {
		return nil
	}
	b.created[dir] = true
	if filepath.Dir(dir) == "/tmp" {
		return b.mountSkeleton(dir) // /tmp is writable, and the command must not rename the ancestors of a mount
	}
	if err := b.createDirectory(filepath.Dir(dir)); err != nil {
		return err
	}
	return unix.Mkdirat(b.root, "."+dir, 0o755)
}

// copyLinks creates the symbolic links through which the grants are reached, and those of the created directories.
func (b *rootBuilder) copyLinks(links []string) error {
	for dir := range b.created {
		entries, _ := os.ReadDir(dir) // an unreadable directory contributes nothing
		for _, entry := range entries {
			if entry.Type() == os.ModeSymlink && dir != "/tmp" {
				links = append(links, filepath.Join(dir, entry.Name()))
			}
		}
	}
	for _, link := range links {
		target, err := os.Readlink(link)
		if err != nil || getMountMode(b.mounts, link) != 0 || Contains("/proc", link) {
			continue
		}
		if err := b.createDirectory(filepath.Dir(link)); err != nil {
			return err
		}
		if err := unix.Symlinkat(target, b.root, "."+link); err != nil && !errors.Is(err, unix.EEXIST) {
			return fmt.Errorf("create the link %s: %w", link, err)
		}
	}
	return nil
}

// openPath returns an O_PATH descriptor without following any symbolic link. If path is a link, the descriptor refers to the link.
func openPath(dir int, path string) (int, error) {
	return unix.Openat2(dir, path, &unix.OpenHow{Flags: unix.O_PATH | unix.O_NOFOLLOW | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS})
}

// createFileSystem returns the descriptor of a detached mount. option has the form name=value.
func createFileSystem(fsType, option string) (int, error) {
	context, err := unix.Fsopen(fsType, unix.FSOPEN_CLOEXEC)
	if err != nil {
		return 0, fmt.Errorf("create a %s: %w", fsType, err)
	}
	defer func() { _ = unix.Close(context) }()
	name, value, _ := strings.Cut(option, "=")
	if err := errors.Join(unix.FsconfigSetString(context, name, value), unix.FsconfigCreate(context)); err != nil {
		return 0, fmt.Errorf("configure a %s: %w", fsType, err)
	}
	return unix.Fsmount(context, unix.FSMOUNT_CLOEXEC, unix.MOUNT_ATTR_NOSUID)
}
