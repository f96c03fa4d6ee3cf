//! Has names looked up in `/etc/hosts` and then in DNS, whatever `/etc/nsswitch.conf` says.
//!
//! Those two sources are part of glibc. Any other, such as systemd's `resolve`, is a shared library
//! that brings the host's glibc with it, which can crash a static program. A dynamic one could load
//! it, but a name would then resolve for `apilane install` and not in the pod.

/// Call it before any other thread starts.
pub fn use_hosts_file_and_dns() {
    // SAFETY: the signature is that of <nss.h>, both strings are static and end in NUL, and no
    // lookup can be running yet. No crate offers this call.
    #[cfg(target_env = "gnu")]
    #[allow(unsafe_code)]
    unsafe {
        use std::ffi::{c_char, c_int};

        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, sources: *const c_char) -> c_int;
        }
        __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr());
    }
}
