//! The kernel's error numbers as `i32`, the type of libc's `errno` and of the proxy's answers.

macro_rules! signed {
    ($($name:ident)*) => {
        $(pub const $name: i32 = linux_raw_sys::errno::$name.cast_signed();)*
    };
}

signed! {
    EACCES EAGAIN ECONNABORTED EFAULT EINTR EINVAL EIO EMFILE ENODATA ENODEV ENOENT ENOMEM ENOTCONN ENOTTY ENXIO
    EOPNOTSUPP EPERM
}
