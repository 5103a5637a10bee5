cimport cython

cdef object parse, scan, write, Raw, Tensor, InferenceTensor


@cython.locals(used=Py_ssize_t)
cpdef list read_tensors(list entries, text, binary, role, model)
cpdef binary_tensor(name, datatype, shape, data, role, model)
