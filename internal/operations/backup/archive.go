package backup

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"toolgate/internal/platform/vault"
)

// A backup is a header line followed by sections. A section is a gzip stream that is split into chunks and terminated by an empty chunk.
// Each chunk is sealed with the master key. Its associated data has the file ID and the chunk index, so reordering or omission is detected.
const (
	magic           = "toolgate-backup-1"
	chunkBytes      = 256 << 10
	maxSealOverhead = 64 // an upper bound on the bytes that Seal adds
)

var errCorrupt = errors.New("the backup is corrupt or truncated")

type archive struct {
	master     vault.MasterKey
	fileID     string
	chunkCount int
}

func (a *archive) getNextChunkAAD() string {
	a.chunkCount++
	return fmt.Sprintf("backup/%s/%d", a.fileID, a.chunkCount)
}

type archiveWriter struct {
	archive
	out io.Writer
}

func newWriter(out io.Writer, master vault.MasterKey) (*archiveWriter, error) {
	w := &archiveWriter{archive{master: master, fileID: rand.Text()}, out}
	_, err := fmt.Fprintln(out, magic, master.GetID(), w.fileID)
	return w, err
}

func (w *archiveWriter) writeSection(writeContent func(io.Writer) error) error {
	buffered := bufio.NewWriterSize(w, chunkBytes)
	gzipWriter, _ := gzip.NewWriterLevel(buffered, gzip.BestSpeed) // fails only for an invalid level
	if err := writeContent(gzipWriter); err != nil {
		return err
	}
	return errors.Join(gzipWriter.Close(), buffered.Flush(), w.writeChunk(nil))
}

func (w *archiveWriter) Write(p []byte) (int, error) {
	for chunk := range slices.Chunk(p, chunkBytes) {
		if err := w.writeChunk(chunk); err != nil {
			return 0, err
		}
	}
	return len(p), nil
}

func (w *archiveWriter) writeChunk(plaintext []byte) error {
	sealed := w.master.Seal(w.getNextChunkAAD(), plaintext)
	_, err := w.out.Write(append(binary.BigEndian.AppendUint32(nil, uint32(len(sealed))), sealed...))
	return err
}

type archiveReader struct {
	archive
	in           *bufio.Reader
	chunk        bytes.Reader
	sectionEnded bool
}

func newReader(in io.Reader, master vault.MasterKey) (*archiveReader, error) {
	r := &archiveReader{in: bufio.NewReader(in)}
	line, err := r.in.ReadSlice('\n')
	if err != nil && !errors.Is(err, io.EOF) && !errors.Is(err, bufio.ErrBufferFull) {
		return nil, err
	}
	fields := strings.Fields(string(line))
	if len(fields) != 3 || fields[0] != magic {
		return nil, errors.New("this is not a file that 'toolgate backup' wrote")
	}
	if fields[1] != master.GetID() {
		return nil, fmt.Errorf("the backup is sealed with master key %.16q, and the key given is %q: use the key that was in use when it was taken", fields[1], master.GetID())
	}
	r.master, r.fileID = master, fields[2]
	return r, nil
}

// readSection passes the next section to readContent, which must read it to EOF.
func (r *archiveReader) readSection(readContent func(io.Reader) error) error {
	r.sectionEnded = false
	gzipReader, err := gzip.NewReader(r)
	if err != nil {
		return err
	}
	return readContent(gzipReader)
}

func (r *archiveReader) Read(p []byte) (int, error) {
	if r.chunk.Len() == 0 && !r.sectionEnded {
		plaintext, err := r.readChunk()
		if err != nil {
			return 0, err
		}
		r.chunk.Reset(plaintext)
		r.sectionEnded = len(plaintext) == 0
	}
	return r.chunk.Read(p)
}

func (r *archiveReader) readChunk() ([]byte, error) {
	var size uint32
	if binary.Read(r.in, binary.BigEndian, &size) != nil || size > chunkBytes+maxSealOverhead {
		return nil, errCorrupt
	}
	sealed := make([]byte, size)
	if _, err := io.ReadFull(r.in, sealed); err != nil {
		return nil, errCorrupt
	}
	plaintext, err := r.master.Unseal(r.getNextChunkAAD(), sealed)
	if err != nil {
		return nil, errCorrupt
	}
	return plaintext, nil
}
