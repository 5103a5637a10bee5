cimport cython

from edge.wire.schema_slots cimport InferenceTensor

cdef object parse, scan, Tensor


@cython.locals(used=Py_ssize_t, entry=InferenceTensor)
cpdef list read_tensors(list entries, text, binary, role, model, bint may_share=*)
cpdef binary_tensor(name, datatype, shape, data, role, model)
