# As edge/core/slots.pxd, for the envelope of a request.

cimport edge.core.slots


cdef extern from *:
    ctypedef class edge.wire.schemas.InferenceRequest [object Slots7, check_size error]:
        cdef object id "at[0]", inputs "at[1]", outputs "at[5]", parameters "at[6]"

    ctypedef class edge.wire.schemas.InferenceTensor [object Slots5, check_size error]:
        cdef object data "at[0]", datatype "at[1]", name "at[2]", parameters "at[3]", shape "at[4]"
