//! Writing files so that a reader, or a power cut, sees the old content or the new.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

/// Gives `path` this content. A file that exists keeps its mode and owner, and a link stays a link;
/// a new one gets `mode`.
///
/// The content is first written in `scratch`, which must be on the same file system, or else beside
/// the file.
pub fn replace(path: &Path, content: &[u8], mode: u32, scratch: Option<&Path>) -> io::Result<()> {
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    let folder = target.parent().filter(|folder| !folder.as_os_str().is_empty());
    let folder = folder.unwrap_or(Path::new("."));
    let mut draft =
        tempfile::Builder::new().prefix(DRAFT_PREFIX).tempfile_in(scratch.unwrap_or(folder))?;
    let permissions = match fs::metadata(&target) {
        Ok(old) => {
            fchown(&draft, Some(old.uid()), Some(old.gid()))?;
            old.permissions()
        }
        Err(_) => Permissions::from_mode(mode),
    };
    draft.as_file().set_permissions(permissions)?;
    draft.write_all(content)?;
    draft.as_file().sync_all()?;
    draft.persist(&target)?;
    File::open(folder)?.sync_all()
}

/// Starts the name of what a killed writer leaves behind.
pub const DRAFT_PREFIX: &str = ".apilane-draft-";
