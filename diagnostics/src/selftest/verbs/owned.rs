//! Ownership of one libibverbs object of any type.

use std::ffi::c_int;
use std::io;
use std::marker::PhantomData;

use super::ffi::Pointer;

/// A function such as `ibv_destroy_qp`.
type Destroy = unsafe extern "C" fn(Pointer) -> c_int;

/// A libibverbs object, which is destroyed when this is dropped. `'a` borrows the objects it was made from.
pub struct OwnedObject<'a> {
    /// The object, such as an `ibv_qp`. It is never null.
    pub(super) pointer: Pointer,
    destroy: Destroy,
    parents: PhantomData<&'a ()>,
}

impl OwnedObject<'_> {
    /// Takes ownership of what a creating function has just returned. A null pointer gives the error in `errno`.
    ///
    /// # Safety
    ///
    /// `pointer` must be null or a new object that `destroy` destroys, and its parents must outlive the result.
    pub(super) unsafe fn new(pointer: Pointer, destroy: Destroy) -> io::Result<Self> {
        if pointer.is_null() {
            return Err(io::Error::last_os_error());
        }
        Ok(Self {
            pointer,
            destroy,
            parents: PhantomData,
        })
    }
}

impl Drop for OwnedObject<'_> {
    fn drop(&mut self) {
        // SAFETY: `destroy` matches the object, and whatever was made from it borrowed it and so is gone.
        unsafe { (self.destroy)(self.pointer) };
    }
}
